from onecard.client.cli import main

main()
