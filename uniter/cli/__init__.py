"""The `uniter` command: one thin file per subcommand."""
