"""Settings: `.env`, their types, their rules and which source wins."""
