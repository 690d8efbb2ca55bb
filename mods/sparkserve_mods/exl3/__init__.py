"""DeepSeek V4 with its routed experts in EXL3: 2 bits a weight, MCG codebook."""
