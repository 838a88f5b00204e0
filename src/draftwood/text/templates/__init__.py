"""Running a chat template, which is not trusted, in a sandbox and within limits."""
