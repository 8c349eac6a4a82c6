"""hotops under other libraries' interfaces."""
