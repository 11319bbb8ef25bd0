from barreleye.cli import main

main()
