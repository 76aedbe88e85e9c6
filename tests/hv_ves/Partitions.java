import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.util.HexFormat;
import org.apache.kafka.clients.producer.internals.BuiltInPartitioner;

/** Prints the partition that Java's producer picks for each line of hex on standard input. */
public class Partitions {
    public static void main(String[] arguments) {
        int partitions = Integer.parseInt(arguments[0]);
        new BufferedReader(new InputStreamReader(System.in)).lines().forEach(
            key -> System.out.println(BuiltInPartitioner.partitionForKey(HexFormat.of().parseHex(key), partitions)));
    }
}
