"""How near a Spark comes to the limit that its memory sets: in whole decode steps, and in the kernels."""
