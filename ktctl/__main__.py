from ktctl.cli.main import main

main()
