"""vLLM's command line as data, so that it can be checked without importing vLLM."""
