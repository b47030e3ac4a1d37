"""The pages. They call operations and draw the replies: no SQL and no arithmetic."""
