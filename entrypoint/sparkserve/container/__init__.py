"""What runs beside vLLM: preflight, supervisor, health and diagnosis."""
