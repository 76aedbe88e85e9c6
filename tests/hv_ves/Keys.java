import com.google.protobuf.DescriptorProtos.FileDescriptorProto;
import com.google.protobuf.Descriptors.FileDescriptor;
import com.google.protobuf.DynamicMessage;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.util.HexFormat;

/** Reads VesEvent.proto's descriptor, and then headers, each as a line of hex. Prints them as Java writes them. */
public class Keys {
    public static void main(String[] arguments) throws Exception {
        var hex = HexFormat.of();
        var lines = new BufferedReader(new InputStreamReader(System.in));
        var file = FileDescriptorProto.parseFrom(hex.parseHex(lines.readLine()));
        var header = FileDescriptor.buildFrom(file, new FileDescriptor[0]).findMessageTypeByName("CommonEventHeader");
        for (String line; (line = lines.readLine()) != null; ) {
            System.out.println(hex.formatHex(DynamicMessage.parseFrom(header, hex.parseHex(line)).toByteArray()));
        }
    }
}
