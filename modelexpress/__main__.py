from modelexpress.cli.app import main

main()
