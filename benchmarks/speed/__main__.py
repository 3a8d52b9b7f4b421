"""Every speed figure, each beside its baseline in the same run, and then against its target.

Usage: python -m benchmarks.speed DEFAULT_BUNDLE FAST_BUNDLE
    [kernels|throughput|plumbing|readers|accuracy|cheaper|scale|gpu ...]
"""

import sys

from benchmarks.output import show
from benchmarks.speed.accuracy import accuracy, cheaper
from benchmarks.speed.gpu import gpu
from benchmarks.speed.inputs import Bundles
from benchmarks.speed.kernels import kernels
from benchmarks.speed.plumbing import plumbing, readers
from benchmarks.speed.scale import scale
from benchmarks.speed.targets import Target
from benchmarks.speed.throughput import throughput

SECTIONS = {each.__name__: each for each in (kernels, throughput, plumbing, readers, accuracy, cheaper, scale, gpu)}

if len(sys.argv) < 3 or not SECTIONS.keys() >= set(sys.argv[3:]):
    sys.exit(__doc__)
show(
    Target._fields, [target for name in sys.argv[3:] or SECTIONS for target in SECTIONS[name](Bundles(*sys.argv[1:3]))]
)
