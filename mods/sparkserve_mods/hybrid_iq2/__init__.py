"""DeepSeek V4 with gate and up projections in IQ2_XXS and down projections in Q2_K."""
