"""The dry run, the step, the one training loop, and evaluation."""
