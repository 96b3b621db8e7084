"""Images with more than 8 bits a sample or with extra bands, and their conversion to RGB."""
