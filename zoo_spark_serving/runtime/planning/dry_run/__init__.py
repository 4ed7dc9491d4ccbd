"""The dry run in a supervised process, for a Scorer that keeps its model out of the driver."""
