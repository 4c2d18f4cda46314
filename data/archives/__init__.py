"""From downloads to a data set's folder: `reading` opens archives, `downloads` places them, `unpacking` writes."""
