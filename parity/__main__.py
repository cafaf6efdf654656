import sys

from parity._cli import main

sys.exit(main())
