import sys

from affseg.cli.main import main

sys.exit(main())
