"""Batch jobs: a file of prompts in, a line for each answer out, and no work lost when the process is killed."""
