"""Students that give the teacher's vectors, for any kind of sample."""
