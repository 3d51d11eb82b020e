from slimcut.cli.app import main

main()
