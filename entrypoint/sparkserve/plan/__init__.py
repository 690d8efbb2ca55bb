"""Settings, a recipe and the flag table become a launch plan or findings. No I/O past reading files."""
