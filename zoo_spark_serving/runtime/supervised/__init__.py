"""Running a job's code in a supervised process, and finding the row that ends one."""
