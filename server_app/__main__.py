from server_app.cli.main import main

main()
