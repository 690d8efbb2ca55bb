"""What differs between the engines that a recipe can name: vLLM and SGLang."""
