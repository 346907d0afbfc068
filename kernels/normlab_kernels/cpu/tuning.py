"""Every constant that trades one speed against another.

Those marked * fix the order of sums. They depend on shapes alone, so the thread count never changes a bit.
"""

# Below this many values, waking the other threads costs more than they save.
PARALLEL_VALUES = 32_768

# A block of channels goes through all of its passes before the next block starts. This many values of x,
# and as many of the gradient, should stay in L2 meanwhile.
BLOCK_VALUES = 32_768

# * A group of samples is cut into at most this many parts, which threads can share.
MAX_SPLITS = 32
# * The fewest channels-last rows, and values, worth a part of their own.
PART_ROWS, PART_VALUES = 128, 16_384
# * Planar input is shared out by channel, unless it has fewer channels than this.
FEW_CHANNELS = 8

# * A planar strip holds about this many values: 128 float32 additions in a lane before they move to float64.
PLANAR_STRIP_VALUES = 2048
# * A channels-last strip holds about so many values over all channels, in at least so many rows. Long strips
# load their coefficients less often, but stride too far for memory to stream: they suit tensors that fit the
# last cache. Walking row by row was no faster.
CACHED_STRIP, STREAMED_STRIP = (2048, 8), (256, 4)
CACHED_VALUES = 4 * 2**20
MAX_STRIP_ROWS = 64

# A float32 result of so many values is stored past the caches, which it would not stay in. That slows down
# channels-last strips over wider rows than these.
STREAMED_RESULT_VALUES, STREAMED_RESULT_CHANNELS = 4 * 2**20, 128

# A result of this size asks for huge pages, as NumPy's arrays do.
HUGE_PAGE_BYTES = 4 * 2**20

# How many values ahead to prefetch in a plane longer than a strip. Shorter ones prefetch the next sample's.
PLANAR_PREFETCH_VALUES = 512

# Vector norms take up to 16 rows at once, while they hold no more values than this.
BUNDLE_VALUES = 2048
# How many values ahead vector norms prefetch: along rows, and along each channel's plane.
ROW_PREFETCH_VALUES = 512
COLUMN_PREFETCH_VALUES = 32
# * Float32 additions to one sum of a weight's gradient, and the fewest parts that a vector norm aims for.
WEIGHT_SUM_DEPTH = 256
MIN_VECTOR_PARTS = 16

# Layer norm and RMS norm take rows through both steps in bundles of about this many values.
ROW_BUNDLE_VALUES = 1024
# * Their sums along a row move to float64 after this many values.
ROW_PIECE_VALUES = 2048
# * The fewest rows that are worth sums of their own for the parameters' gradients.
WEIGHT_SUM_ROWS = 16
