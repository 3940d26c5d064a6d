import sys

from torch_ext._cli import main

sys.exit(main())
