import sys

from octavo._cli import main

sys.exit(main())
