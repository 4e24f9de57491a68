from treegen.cli.main import main

main()
