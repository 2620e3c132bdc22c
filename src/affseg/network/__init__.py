"""The U-Net, its loss, the devices it runs on, and the saved model."""
