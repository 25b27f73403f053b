"""What each kind of plugin part is given and must give back."""
