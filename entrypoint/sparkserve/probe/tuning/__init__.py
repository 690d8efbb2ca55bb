"""What `tune` measures of each trial, how it ranks them, and how it shows the result."""
