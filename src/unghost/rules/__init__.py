"""Evidence in, verdict out. Nothing here touches a disk, a network or a clock."""
