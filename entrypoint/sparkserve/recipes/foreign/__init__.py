"""Read foreign recipes into our own format: those of eugr/spark-vllm-docker (format 1) and sparkrun (2)."""
