"""What would be faster, what would fit, which quant to take, and what is in the way."""
