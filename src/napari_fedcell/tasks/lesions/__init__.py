"""Brain lesions in MRI, with a 3D STU-Net or a 2D U-Net on slices."""
