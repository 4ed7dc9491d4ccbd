"""Files on any filesystem: this machine's disk, Hadoop's where a JVM runs, and pyarrow's elsewhere."""
