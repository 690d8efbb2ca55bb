"""Makes a decode step of DeepSeek V4 read fewer bytes: smaller copies of weights, and shorter drafts."""
