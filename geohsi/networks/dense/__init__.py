"""Dense evaluation: a window network at every pixel of a tile, without extracting the windows.

`recording` captures the network's forward pass as ATen operations. `compiler` executes them on
`symbolic` tensors, by the rules in `elementwise`, `pooling` and `convolution`, which builds a
`graph` of feature maps that overlapping windows share. `evaluator` runs that graph on tiles.
"""
