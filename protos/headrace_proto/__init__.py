"""The wire protocol and its generated stubs."""
