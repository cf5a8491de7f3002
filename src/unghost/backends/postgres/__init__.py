"""What the back ends on PostgreSQL share: its nodes, their files, and the purge."""
