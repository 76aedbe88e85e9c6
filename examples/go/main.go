// This sends each line of its standard input, such as "web7 12", as a Stats message.
// docs/sending.md says how to build it.
package main

import (
	"bufio"
	"flag"
	"fmt"
	"log"
	"os"
	"time"
)

func main() {
	to := flag.String("to", "localhost:3333", "the collector's address")
	flag.Parse()
	sender, err := NewSender(*to)
	check(err)
	defer sender.Disconnect()

	lines := bufio.NewScanner(os.Stdin)
	for count := 1; lines.Scan(); count++ {
		stats := &Stats{}
		_, err := fmt.Sscan(lines.Text(), &stats.Name, &stats.Qps)
		check(err)
		check(sender.Add(stats))
		if count%1000 == 0 { // A service would flush by a timer.
			check(sender.Flush(30 * time.Second))
		}
	}
	check(lines.Err())
	check(sender.Flush(30 * time.Second))
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
