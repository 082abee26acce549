"""One function a layout. Each lists the images in a `Files`, or returns an empty list if the layout is not its own."""
