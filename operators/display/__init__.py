"""Episodes as people look at them: colours, videos and notebook cells."""
