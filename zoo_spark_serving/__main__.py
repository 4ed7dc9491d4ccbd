"""``python -m zoo_spark_serving``, and the file to hand to spark-submit."""

import sys

# Absolute, because spark-submit runs this file as a script.
from zoo_spark_serving.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
