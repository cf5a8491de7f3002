"""The queries, in SQL that every engine takes."""
