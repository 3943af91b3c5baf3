"""Label images with trained models that act as annotators, as ImageNet-PI was made."""
