from headrace_server.cli.main import main

main()
