"""What a running server is doing now: its speed, its queue, its cache, and its nodes' memory."""
