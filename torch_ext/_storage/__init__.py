"""What a tensor's memory holds while recording: cells, views of them, and autograd edges."""
