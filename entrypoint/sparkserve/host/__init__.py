"""What runs beside Docker: Compose, nodes, doctor and native mode."""
