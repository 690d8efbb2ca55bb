"""Read the recipes of eugr/spark-vllm-docker (format 1) and sparkrun (format 2) into our own format."""
